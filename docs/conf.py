"""The manual's site: sphinx-build --fail-on-warning docs build/manual"""

from importlib.metadata import version as installed_version

project = "hpctensor"
release = installed_version(project)
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = False
smartquotes = False
