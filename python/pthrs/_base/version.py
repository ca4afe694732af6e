"""The version, which a test holds equal to the crate's."""

VERSION = "0.1.0"
