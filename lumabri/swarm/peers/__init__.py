"""Who exists, how quick and how healthy: one table, one back-off, one wait, and the bans."""
