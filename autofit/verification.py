Report=verification=None
