package eauth

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/go-ldap/ldap/v3"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// revisionAttribute is OpenLDAP's, and changes with each edit of an entry. It is the only
// sign of a new password in a directory that keeps no time of the last change.
const revisionAttribute = "entryCSN"

// Directories hide passwords, and each make has its own names for what shows a change of one.
var (
	passwordTimes = []string{"pwdChangedTime", "pwdLastSet", "pwdUpdateTime", "krbLastPwdChange"}
	// accountMarks change when an account is made anew or disabled.
	accountMarks = []string{"entryUUID", "objectGUID", "nsUniqueId", "userAccountControl", "nsAccountLock", "shadowLastChange"}
	// loginTraces show that mere logins edit the entry, so that its revision says nothing.
	loginTraces = []string{"authTimestamp", "pwdLastSuccess", "pwdFailureTime"}

	stampAttributes = slices.Concat(passwordTimes, accountMarks, loginTraces, []string{revisionAttribute})
)

// entryStamp returns a digest of the account's state and, after a space, the entry's revision if that is needed.
func entryStamp(user *ldap.Entry) string {
	state := [][]string{{strings.ToLower(user.DN)}}
	for _, name := range slices.Concat(passwordTimes, accountMarks) {
		state = append(state, user.GetEqualFoldAttributeValues(name))
	}
	stamp := stampOf(fmt.Sprintf("%q", state))
	has := func(name string) bool { return user.GetEqualFoldAttributeValue(name) != "" }
	if slices.ContainsFunc(slices.Concat(passwordTimes, loginTraces), has) {
		return stamp
	}
	return stamp + " " + user.GetEqualFoldAttributeValue(revisionAttribute)
}

func sameEntryStamp(a, b string) bool {
	stateA, revisionA, _ := strings.Cut(a, " ")
	stateB, revisionB, _ := strings.Cut(b, " ")
	return stateA == stateB && (revisionA == revisionB || revisionA == "" || revisionB == "")
}

func (d *directory) recheck(ctx context.Context, login *pb.Login) error {
	// Only the user's password, which is not kept, opens such a directory.
	if d.bindsAsUser() {
		return nil
	}
	return d.connected(ctx, func(conn *ldap.Conn) error {
		if err := d.bindSearchAccount(conn); err != nil {
			return err
		}
		user, err := d.findByFilter(conn, login.GetTypedName())
		switch {
		case err != nil:
			return err
		case !sameEntryStamp(entryStamp(user), login.GetPasswordStamp()):
			return errNewPassword
		case d.bindPasswordFile == "":
			return nil // At the login the groups were read as the user, who may see more than we do now.
		}
		groups, err := d.groups(conn, user, login.GetName())
		if err != nil {
			return err
		}
		return checkGroupsKept(login, groups)
	})
}
