"""The SQL index: its schema, its migrations, and the connections to SQLite and PostgreSQL."""
