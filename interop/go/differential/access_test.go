package differential

import "github.com/twmb/franz-go/pkg/kmsg"

// Neither broker requires credentials here. interop/tests/test_security.py logs in.
func logInOutOfTurn(s *session) {
	s.step("choose a mechanism", &kmsg.SASLHandshakeRequest{Mechanism: "SCRAM-SHA-256"})
	s.step("send a token", &kmsg.SASLAuthenticateRequest{SASLAuthBytes: []byte("n,,n=a,r=b")})
}

func manageACLs(s *session) {
	user := "User:" + s.name
	create := func(principal string) kmsg.Request {
		return &kmsg.CreateACLsRequest{Creations: []kmsg.CreateACLsRequestCreation{{
			ResourceType: kmsg.ACLResourceTypeTopic, ResourceName: s.name,
			ResourcePatternType: kmsg.ACLResourcePatternTypePrefixed,
			Principal:           principal, Host: "*",
			Operation: kmsg.ACLOperationRead, PermissionType: kmsg.ACLPermissionTypeAllow,
		}}}
	}
	describe := func(name string, pattern kmsg.ACLResourcePatternType) kmsg.Request {
		return &kmsg.DescribeACLsRequest{
			ResourceType: kmsg.ACLResourceTypeAny, ResourceName: &name, ResourcePatternType: pattern,
			Principal: &user, Operation: kmsg.ACLOperationAny, PermissionType: kmsg.ACLPermissionTypeAny,
		}
	}
	s.step("allow", create(user))
	s.step("allow again", create(user))
	s.step("allow a bare name", create(s.name))
	until("the ACL is listed", func() bool {
		found := s.ask(describe(s.name, kmsg.ACLResourcePatternTypeAny))
		return len(found.(*kmsg.DescribeACLsResponse).Resources) > 0
	})
	s.step("ACLs by name", describe(s.name, kmsg.ACLResourcePatternTypeAny))
	s.step("literal ACLs", describe(s.name, kmsg.ACLResourcePatternTypeLiteral))
	s.step("ACLs that apply", describe(s.name+"-eu", kmsg.ACLResourcePatternTypeMatch))
	remove := &kmsg.DeleteACLsRequest{Filters: []kmsg.DeleteACLsRequestFilter{{
		ResourceType: kmsg.ACLResourceTypeAny, ResourcePatternType: kmsg.ACLResourcePatternTypeAny,
		Principal: &user, Operation: kmsg.ACLOperationAny, PermissionType: kmsg.ACLPermissionTypeAny,
	}}}
	s.step("remove ACLs", remove)
	s.step("remove ACLs again", remove)
}

func manageUsers(s *session) {
	put := func(iterations int32) kmsg.Request {
		return &kmsg.AlterUserSCRAMCredentialsRequest{Upsertions: []kmsg.AlterUserSCRAMCredentialsRequestUpsertion{{
			Name: s.name, Mechanism: 1, Iterations: iterations, Salt: []byte("salt"), SaltedPassword: make([]byte, 32),
		}}}
	}
	describe := &kmsg.DescribeUserSCRAMCredentialsRequest{Users: []kmsg.DescribeUserSCRAMCredentialsRequestUser{{Name: s.name}}}
	remove := &kmsg.AlterUserSCRAMCredentialsRequest{Deletions: []kmsg.AlterUserSCRAMCredentialsRequestDeletion{{Name: s.name, Mechanism: 1}}}
	s.step("describe a missing user", describe)
	s.step("add a weak credential", put(1))
	s.step("add a credential", put(4096))
	until("the user is listed", func() bool {
		return s.ask(describe).(*kmsg.DescribeUserSCRAMCredentialsResponse).Results[0].ErrorCode == 0
	})
	s.step("describe a user", describe)
	s.step("remove a credential", remove)
	s.step("remove a credential again", remove)

	limit := func(key string, value float64) kmsg.Request {
		return &kmsg.AlterClientQuotasRequest{Entries: []kmsg.AlterClientQuotasRequestEntry{{
			Entity: []kmsg.AlterClientQuotasRequestEntryEntity{{Type: "user", Name: &s.name}},
			Ops:    []kmsg.AlterClientQuotasRequestEntryOp{{Key: key, Value: value}},
		}}}
	}
	quotas := &kmsg.DescribeClientQuotasRequest{Components: []kmsg.DescribeClientQuotasRequestComponent{{EntityType: "user", Match: &s.name}}}
	s.step("describe no quota", quotas)
	s.step("set a negative quota", limit("producer_byte_rate", -1))
	s.step("set an unknown quota", limit("no_such_rate", 1))
	s.step("set a quota", limit("producer_byte_rate", 1024))
	until("the quota is listed", func() bool {
		return len(s.ask(quotas).(*kmsg.DescribeClientQuotasResponse).Entries) > 0
	})
	s.step("describe a quota", quotas)
}
