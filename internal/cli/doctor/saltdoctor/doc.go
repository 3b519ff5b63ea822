// Package saltdoctor finds out why a Salt minion cannot sign in to a master.
//
// A sign-in can leave a file on the master, so it comes last: after the
// minion's files and a probe have shown no fault, and only with the minion's
// own id and key.
//
// minion.go checks the minion's files. master.go probes and signs in through package
// saltwire, and turns each of its errors into a cause and the commands that cure it.
package saltdoctor
