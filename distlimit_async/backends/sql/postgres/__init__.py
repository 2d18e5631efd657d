"""The PostgreSQL backend. Of these modules, only backend.py can be imported without psycopg."""
