package proxy

// LinkUp reports whether the authority's log is being followed.
func (h *health) LinkUp() bool { return h.replica.Link().Up() }
