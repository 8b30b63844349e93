# Tests and builds the book, and publishes the site. It needs no edit in a fork,
# because the build reads the repository's address from GITHUB_REPOSITORY. But a fork must first
# enable workflows, on its Actions tab, and choose "GitHub Actions" as the source of its Pages.
name: Book

on:
  push:
    branches-ignore: [gh-pages]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: book-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      TORCH: cpu # no CUDA libraries
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y graphviz
      - run: npm ci --prefix tests/browser
      - run: make lint test
      - run: >-
          .venv/bin/python -m pytest -n 2 tests/environments/test_released_notebooks.py
          tests/environments/test_notebooks_on_another_thread.py
      - run: tar -C _build/html -cf site.tar .
      - uses: actions/upload-artifact@v7
        with:
          name: site
          path: site.tar

  publish:
    needs: test
    if: github.event_name != 'pull_request' && github.ref_name == github.event.repository.default_branch
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          name: site
          path: ${{ runner.temp }}
      # The Colab buttons open the notebooks on this branch.
      - name: Replace gh-pages with the site
        run: |
          git switch --orphan gh-pages
          tar -xf "$RUNNER_TEMP/site.tar"
          git add --all
          git -c user.name='github-actions[bot]' -c user.email='github-actions[bot]@users.noreply.github.com' \
            commit --quiet --message "Publish $GITHUB_SHA"
          git push --force origin gh-pages
      - uses: actions/upload-pages-artifact@v5
        with:
          path: .

  # A push with GITHUB_TOKEN starts no Pages build, so the site is deployed from here.
  deploy:
    needs: publish
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
