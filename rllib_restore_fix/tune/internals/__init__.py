"""All uses of Tune's private API."""
