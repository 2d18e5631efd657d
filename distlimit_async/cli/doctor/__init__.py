"""`distlimit doctor`. Its checks write only keys of their own, which expire in about a minute."""
