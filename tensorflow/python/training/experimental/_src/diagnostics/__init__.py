"""Tools that examine a user's training job and leave it unchanged."""
