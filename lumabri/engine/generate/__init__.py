"""From a prompt's ids to a reply's: scheduling, cached prefixes, drafting and sampling."""
