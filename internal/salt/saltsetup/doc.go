// Package saltsetup says which files put fleetpki's extension into a Salt master, and writes them.
//
// The modules go into a folder beside the master's main file, and one file in master.d names
// that folder and the engine. `fleetpki setup salt` writes what differs. A frontend makes the same
// comparison, to find an extension that is out of date.
package saltsetup
