package state

import (
	"iter"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// Token returns the authority's half of a token.
func (v *View) Token(id string) *pb.Token { return get[pb.Token](v, tokenPrefix+id) }

// Tokens yields the tokens whose id sorts after this one, with their ids.
func (v *View) Tokens(after string) iter.Seq2[string, *pb.Token] {
	return func(yield func(string, *pb.Token) bool) {
		for key, value := range v.r.Scan(tokenPrefix, tokenPrefix+after) {
			if !yield(strings.TrimPrefix(key, tokenPrefix), decode[pb.Token](v, key, value)) {
				return
			}
		}
	}
}

// PutToken stores a token, outside the log.
func (tx *Tx) PutToken(id string, token *pb.Token) { tx.put(tokenPrefix+id, token) }

// Redemption returns the use that a holder made of a token.
func (v *View) Redemption(tokenID, holder string) *pb.Redemption {
	return get[pb.Redemption](v, redemptionPrefix+tokenID+"/"+holder)
}

// Redemptions returns how many holders have used a token.
func (v *View) Redemptions(tokenID string) uint64 { return v.number(redemptionPrefix + tokenID) }

// Redeemers returns the holders that have used a token.
func (v *View) Redeemers(tokenID string) []string {
	return slices.Collect(v.suffixes(redemptionPrefix+tokenID+"/", "", ""))
}

// PutRedemption stores a holder's use of a token, outside the log.
func (tx *Tx) PutRedemption(tokenID, holder string, r *pb.Redemption) {
	if tx.Redemption(tokenID, holder) == nil {
		tx.putNumber(redemptionPrefix+tokenID, tx.Redemptions(tokenID)+1)
	}
	tx.put(redemptionPrefix+tokenID+"/"+holder, r)
}
