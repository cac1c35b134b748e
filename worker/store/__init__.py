"""SQL persistence. Its functions take and return typed records, and no other package imports SQLAlchemy."""

lazy import sqlalchemy

# The alias is evaluated on demand, so importing it, or the settings in `config`, does not load SQLAlchemy.
type Engine = sqlalchemy.Engine
