"""Turns captured and analysed data into pictures, reports and widgets."""
