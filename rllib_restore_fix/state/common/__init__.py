"""Parts that the API stacks share."""
