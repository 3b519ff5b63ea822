// Package saltconfig reads the configuration of a Salt master or minion by Salt's own rules.
//
// A main file and its includes are merged into options, of which the last wins (load.go).
// An option is read as Python would read it: the string "False", for one, counts as on.
//
// [ReadMaster] tells a frontend where a master keeps its keys and its event bus, and which
// settings would let minions in without the authority. [Master.OtherSigners] looks for
// signing keys that minions may already trust. A [DropIn] adds to a master's lists without
// hiding what they hold. [ReadMinion] is for the doctor.
package saltconfig
