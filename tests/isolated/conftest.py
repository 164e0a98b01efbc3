from cluster import is_isolated, raise_loopback

if is_isolated():
    raise_loopback()
