title: Backward Twice
author: the Backward Twice authors
copyright: "2026"
only_build_toc_files: true
exclude_patterns: [_build, ".*", "**/.*", book/programs, notebooks/src, src, tests, docs, workshop]

execute:
  execute_notebooks: force
  timeout: 600
  stderr_output: warn

parse:
  myst_enable_extensions: [colon_fence, deflist]

launch_buttons:
  colab_url: ""
  binderhub_url: ""

sphinx:
  extra_extensions: [sphinx.ext.autodoc]
  local_extensions:
    book_extension: book/extension
  config:
    html_title: Backward Twice
    html_static_path: [book/static]
    html_css_files: [book.css]
    html_js_files: [book.js]
    html_context: {default_mode: auto} # else the theme logs an error
    html_copy_source: false
    html_theme_options:
      navbar_persistent: [] # else the phone menu opens nothing
      use_download_button: false
      navigation_with_keys: false
      home_page_in_toc: true
      show_toc_level: 2
    myst_heading_anchors: 3
    nb_ipywidgets_js: {}
    nb_merge_streams: true
    nb_execution_show_tb: true
    nb_mime_priority_overrides: [[html, application/vnd.jupyter.widget-view+json, null]]
    add_module_names: false
    autodoc_typehints: none
    default_role: code

# No PDF is made, and this extension would keep the notebooks from running side by side.
latex:
  use_jupyterbook_latex: false
