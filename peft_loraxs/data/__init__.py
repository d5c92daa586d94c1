"""From a user's file to rows (`tables`), and from rows to the roles of their columns (`columns`)."""
