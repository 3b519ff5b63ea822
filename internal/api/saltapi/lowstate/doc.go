// Package lowstate reads the calls in a salt-api request, which Salt calls its lowstate.
//
// Salt takes a call as JSON, YAML or a form, and takes an argument in several spellings. If the
// rules judged one reading and a master ran another, a user could slip past them. So a call is
// read once: [Read] turns a body into [Fields], and [Fields.Call] turns those into a [Call] with
// exactly the arguments that the function will receive. That value is checked against the rules,
// and [Call.Encode] writes it so that Salt can read it in no other way.
//
// A body's size says little about its memory: parsed, a megabyte of YAML can take hundreds. So
// each request has an [Account], and whatever is about to allocate on its behalf first charges an
// estimate to it. The accounts draw on a [Pool], of which no single client can take all.
package lowstate
