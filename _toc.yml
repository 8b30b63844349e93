format: jb-book
root: book/index
parts:
  - caption: How it works
    numbered: 1
    chapters:
      - file: notebooks/01-what-backward-frees
      - file: notebooks/02-what-retain-graph-costs
  - caption: Five cases
    numbered: 1
    chapters:
      - file: notebooks/03-fed-back-output
      - file: notebooks/04-backward-only-once
      - file: notebooks/05-generator-discriminator
      - file: notebooks/06-expensive-encoder
      - file: notebooks/07-error-or-out-of-memory
  - caption: In the wild
    numbered: 1
    chapters:
      - file: notebooks/08-graphs-that-hide
      - file: notebooks/09-when-twice-is-right
      - file: notebooks/10-inside-libraries
      - file: notebooks/11-cpu-and-gpu
  - caption: Practice
    numbered: 1
    chapters:
      - file: notebooks/12-diagnose-your-code
      - file: notebooks/13-bug-hunts
  - caption: Recipes
    numbered: 1
    chapters:
      - file: notebooks/14-recipes-by-library
  - caption: Reference
    chapters:
      - file: book/decision-guide
      - file: book/error-messages
      - file: book/cheat-sheet
      - file: book/glossary
      - file: book/api
      - file: book/running
      - file: book/teaching
