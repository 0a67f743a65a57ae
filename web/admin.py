"""Django finds this module by name. Importing each page of the console registers it."""

from django.contrib import admin

from web.console import jobs, keys, models, people, policies, workers

__all__ = ["jobs", "keys", "models", "people", "policies", "workers"]

admin.site.index_title = "Overview"
admin.site.index_template = "console/overview.html"
