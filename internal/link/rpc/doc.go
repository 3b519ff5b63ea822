// Package rpc holds what both ends of fleetpki's gRPC API agree on, beyond the
// .proto files.
//
// An error crosses as a status whose code stands for its errkind.Kind: servers call
// [EncodeError] and clients [DecodeError]. What does not fit in one message is split:
// a long reply comes as a stream of pages ([EachPage]), and a decision about many
// names goes in batches ([Decide]).
package rpc
