"""The dashboard's routes: one module for each page, which also handles the forms on that page."""
