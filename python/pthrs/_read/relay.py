"""FORWARD: this is `device_reader.py`."""

from .device_reader import DeviceReader

Relay = DeviceReader
