"""MQTT 5 and 3.1.1, as an input and as a destination."""
