"""How a model's chat is written and read: in mtrl's tags, or in the model's own format."""
