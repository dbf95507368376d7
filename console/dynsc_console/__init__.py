"""The `dynsc` command. The only package that imports the services."""
