// Package doctor finds out why a host or a fleet cannot authenticate. It changes nothing.
//
// This package has the [Finding] that every doctor prints, and turns the status of an
// authority ([Fleet]) or a frontend ([Frontend]) into those. Packages puppetdoctor and
// saltdoctor examine one host, and need no fleetpki at the other end.
package doctor
