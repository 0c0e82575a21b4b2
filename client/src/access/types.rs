//! Users, ACLs and quotas, as the API shows them. Plain data, with no I/O.

use std::{fmt, str::FromStr};

use asof_proto::v1;

use crate::Error;

/// Declares an enum whose variants are those of the gRPC enum of the same name.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident, $noun:literal { $($(#[$about:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        ///
        /// As text it is written as `asof acl` writes it, in lower case with hyphens.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$about])* $variant,)*
            /// One that this client does not know. A request that names it is refused.
            Other,
        }

        impl $name {
            fn from_wire(wire: v1::$name) -> Self {
                match wire {
                    $(v1::$name::$variant => Self::$variant,)*
                    v1::$name::Unspecified => Self::Other,
                }
            }

            fn to_wire(self) -> v1::$name {
                match self {
                    $(Self::$variant => v1::$name::$variant,)*
                    Self::Other => v1::$name::Unspecified,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    Self::Other => f.pad("other"),
                    known => f.pad(&known.to_wire().name()),
                }
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let found = [$(Self::$variant),*].into_iter().find(|it| it.to_string() == text);
                found.ok_or_else(|| Error::InvalidInput(format!("{text:?} is not {}", $noun)))
            }
        }
    };
}

named! {
    /// What an [`Acl`] allows or denies, as in Kafka.
    Operation, "an operation" {
        /// Every operation.
        All,
        /// Reading. Implies `Describe`.
        Read,
        /// Writing. Implies `Describe`.
        Write,
        /// Creating.
        Create,
        /// Deleting and trimming. Implies `Describe`.
        Delete,
        /// Changing anything but settings. Implies `Describe`.
        Alter,
        /// Seeing that it exists, and how it is doing.
        Describe,
        /// Kafka's right for requests between brokers.
        ClusterAction,
        /// Seeing settings.
        DescribeConfigs,
        /// Changing settings. Implies `DescribeConfigs`.
        AlterConfigs,
        /// Kafka's right to be given a producer id.
        IdempotentWrite,
    }
}

named! {
    /// What an [`Acl`] is about.
    ResourceType, "a type of resource" {
        /// A topic.
        Topic,
        /// A group of consumers or workers.
        Group,
        /// The cluster itself, whose name is empty.
        Cluster,
        /// A Kafka producer's transactional id.
        TransactionalId,
        /// A subject of the schema registry.
        Subject,
    }
}

/// Allows or denies one operation. A denial wins, and what nothing allows is denied.
///
/// ```
/// # use asof_client::{Acl, Operation, ResourceType};
/// let acl = Acl::allow("team-a", Operation::Read, ResourceType::Topic, "a.").prefix(true);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Acl {
    /// `*` is every user.
    pub user: String,
    /// What may be done, or may not.
    pub operation: Operation,
    /// What `name` names.
    pub resource_type: ResourceType,
    /// Empty for the cluster. `*` is every resource of the type, unless it is a prefix.
    pub name: String,
    /// It applies to every name that begins with `name`.
    pub prefix: bool,
    /// It is a denial.
    pub deny: bool,
    /// The IP address of the clients that it applies to. `None` is any.
    pub host: Option<String>,
}

impl Acl {
    /// A right on the resource of exactly this name, from any address.
    pub fn allow(
        user: impl Into<String>,
        operation: Operation,
        resource_type: ResourceType,
        name: impl Into<String>,
    ) -> Self {
        let (user, name) = (user.into(), name.into());
        Self { user, operation, resource_type, name, prefix: false, deny: false, host: None }
    }

    /// A denial of the same.
    pub fn deny(
        user: impl Into<String>,
        operation: Operation,
        resource_type: ResourceType,
        name: impl Into<String>,
    ) -> Self {
        Self { deny: true, ..Self::allow(user, operation, resource_type, name) }
    }

    /// Whether it applies to every name that begins with its own.
    #[must_use]
    pub fn prefix(self, prefix: bool) -> Self {
        Self { prefix, ..self }
    }

    pub(super) fn from_wire(acl: v1::Acl) -> Self {
        let operation = Operation::from_wire(acl.operation());
        let resource_type = ResourceType::from_wire(acl.resource_type());
        let v1::Acl { user, name, prefix, deny, host, .. } = acl;
        let host = Some(host).filter(|host| !host.is_empty());
        Self { user, operation, resource_type, name, prefix, deny, host }
    }

    pub(super) fn to_wire(&self) -> v1::Acl {
        let Self { user, operation, resource_type, name, prefix, deny, host } = self.clone();
        v1::Acl {
            user,
            operation: operation.to_wire().into(),
            resource_type: resource_type.to_wire().into(),
            name,
            prefix,
            deny,
            host: host.unwrap_or_default(),
        }
    }
}

/// How many bytes of records a user may move each second, on each node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quota {
    /// `*` is every user without a limit of its own. Each such user gets the whole of it.
    pub user: String,
    /// The limit on writing, if there is one.
    pub write_bytes_per_second: Option<u64>,
    /// The limit on reading, if there is one.
    pub read_bytes_per_second: Option<u64>,
}

impl Quota {
    /// A quota with neither rate.
    pub fn new(user: impl Into<String>) -> Self {
        Self { user: user.into(), ..Self::default() }
    }

    pub(super) fn from_wire(quota: v1::Quota) -> Self {
        let v1::Quota { user, write_bytes_per_second, read_bytes_per_second } = quota;
        Self { user, write_bytes_per_second, read_bytes_per_second }
    }

    pub(super) fn to_wire(&self) -> v1::Quota {
        let Self { user, write_bytes_per_second, read_bytes_per_second } = self.clone();
        v1::Quota { user, write_bytes_per_second, read_bytes_per_second }
    }
}

/// Someone who can log in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// Its name.
    pub name: String,
    /// The SASL mechanisms that it has a credential for, such as `SCRAM-SHA-256`.
    pub mechanisms: Vec<String>,
}

impl User {
    pub(super) fn from_wire(v1::User { name, mechanisms }: v1::User) -> Self {
        Self { name, mechanisms }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_those_of_the_command_line() {
        assert_eq!(Operation::DescribeConfigs.to_string(), "describe-configs");
        assert_eq!("transactional-id".parse(), Ok(ResourceType::TransactionalId));
        for bad in ["", "other", "unspecified", "READ"] {
            assert!(bad.parse::<Operation>().is_err(), "{bad}");
        }
    }

    #[test]
    fn an_operation_of_a_later_release_is_not_taken_for_a_known_one() {
        let acl = Acl::deny("ann", Operation::Read, ResourceType::Group, "a.").prefix(true);
        assert_eq!(Acl::from_wire(acl.to_wire()), acl);
        let later = v1::Acl { operation: 99, ..acl.to_wire() };
        assert_eq!(Acl::from_wire(later).operation, Operation::Other);
    }
}
