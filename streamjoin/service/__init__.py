"""A job as a service: its health, metrics and live page, and running it inside an application."""
