"""Run folders to one HTML page. Python gathers the page's data, and the scripts in `assets` show it."""
