package proxy

import "time"

// WithClock returns c with another clock for certificates, and another interval between looks at them.
func (c Config) WithClock(now func() time.Time, every time.Duration) Config {
	c.now, c.renewEvery = now, every
	return c
}
