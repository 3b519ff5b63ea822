// Package catalog is an index of all hosts in memory, by which a console filters, sorts and counts them.
//
// Indexes in the store would cost every enrolment and every sighting, in every fleet, and still
// give no total for a combination of filters. This one exists only while somebody browses. It is
// read from the store at first use, and dropped after ten minutes without any.
//
// Each query first applies what the log has gained, so decisions show at once, also those of
// another authority. Sightings are not in the log. For those the catalog is read again in the
// background, as often as a twentieth of one core allows.
package catalog
