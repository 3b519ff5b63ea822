// Package bus observes the Salt master beside a frontend.
//
// The master's event bus tells whether it runs, when it has changed its session key, and which minions are there.
// Its configuration is read again and again, since a master that was restarted with
// another one may no longer look at the files that the frontend keeps. While that is in
// doubt, the [Watcher] reports that no decision is in force.
package bus
