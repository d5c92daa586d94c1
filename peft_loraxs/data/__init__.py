"""From a user's file to training examples: rows (`tables`), their roles (`columns`), tokens (`encoding`), a `store`."""
