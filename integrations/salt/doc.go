// Package salt holds the extension that runs inside a Salt master, as `fleetpki setup salt` installs it.
//
// The folders are those of one of Salt's module_dirs. The engine changes the session key, pings
// minions and fires salt/key when the frontend says so. The wheel module turns key.* calls into
// requests, and the runner has manage.down report what became of them. They need nothing but Salt,
// and talk only to the frontend beside them: proxy/internal/salt/extension describes how.
package salt
