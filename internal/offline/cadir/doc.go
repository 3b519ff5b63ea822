// Package cadir reads and writes the CA directory of Puppet Server. It knows the
// files and their formats, and nothing of what an authority makes of them.
//
// A [Source] only reads. Opening one checks the bundle and the key. Hosts' files
// and inventory lines are read one at a time, each with an error of its own, so
// that a large directory needs little memory and one bad file stops nothing.
//
// A [Writer] builds a new directory beside its destination, and renames it into
// place once it is whole.
package cadir
