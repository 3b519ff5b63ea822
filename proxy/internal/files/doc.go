// Package files holds what the parts share that keep another program's files in step.
//
// Each of them runs a [Loop]: a round reads the files, compares them with the
// replica and repairs them. A [Watcher] only brings the next round forward, so
// a lost event delays a repair and never prevents it. A file that is not the
// frontend's own is never destroyed, but goes to an [Aside]. What is written
// belongs to the user whom [OwnerByUser], [OwnerByDir] or [ParseOwner] finds.
package files
