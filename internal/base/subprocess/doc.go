// Package subprocess runs the operator's programs, such as an autosign policy or a reload
// command. It bounds their time and output, and keeps fleetpki's own environment variables
// from them.
package subprocess
