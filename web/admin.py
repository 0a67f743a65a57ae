"""Django finds this module by name. Importing each module of the console registers its pages."""

from importlib import import_module
from pkgutil import iter_modules

from django.contrib import admin

from web import console
from web.console import pages

for module in iter_modules(console.__path__):
    import_module(f"{console.__name__}.{module.name}")

admin.site.extra_urls = lambda: pages.routes  # type: ignore[attr-defined]
