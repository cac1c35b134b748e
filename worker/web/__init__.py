"""The console: its routes, authentication and pages."""
