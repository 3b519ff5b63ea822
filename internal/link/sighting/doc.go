// Package sighting collects the signs of life that an authority or a frontend gets from
// hosts, until they are stored. It gives their ages, never their dates.
package sighting
