"""Serial devices, each optional and with its own thread, and the temperature sensors."""
