"""The public calls, the command line and the IPython extension."""
