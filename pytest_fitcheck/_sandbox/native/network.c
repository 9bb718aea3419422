// The system calls that name addresses.
//
// A dry run may reach a socket that one of its own processes holds, a name server, and what the
// user has allowed. downloads.py vouches for the connections on which it has checked the request.
#include <arpa/inet.h>
#include <stddef.h>
#include <sys/un.h>
#include <sys/xattr.h>

#include "sandbox.h"

enum { DNS_PORT = 53, LISTENING = 0x0a, MAX_VOUCHED = 1024 };
typedef enum { NOBODY, INSIDE, OUTSIDE } Holder;  // of two, the later one counts

typedef union {
  struct sockaddr any;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
  struct sockaddr_un file;
  char bytes[sizeof(struct sockaddr_storage) + 1];  // so that a path always ends
} SocketAddress;

// Where a call has an address. The handlers may change both fields.
typedef struct {
  unsigned long at, size;
} Given;

static struct {
  ino_t vouched[MAX_VOUCHED];  // the latest sockets of downloads; each is connected at once
  unsigned vouched_count;
  unsigned aliases;
} network;

static ino_t inode_of(const Call *call, int descriptor) {
  Path link;
  struct stat status;
  descriptor_link(call, descriptor, link);
  return stat(link, &status) ? 0 : status.st_ino;
}

void mark_download(const Call *call, int descriptor) {
  network.vouched[network.vouched_count++ % MAX_VOUCHED] = inode_of(call, descriptor);
}

static bool is_download(const Call *call) {
  ino_t inode = inode_of(call, call->args[0]);
  for (size_t i = 0; inode && i < MAX_VOUCHED; i++) {
    if (network.vouched[i] == inode) return true;
  }
  return false;
}

// Returns whether the call's socket is a stream, by the name of its protocol.
static bool is_stream(const Call *call) {
  Path link;
  char protocol[32] = "";
  descriptor_link(call, call->args[0], link);
  getxattr(link, "system.sockprotoname", protocol, sizeof protocol - 1);
  return strncmp(protocol, "UDP", 3) && strncmp(protocol, "PING", 4) && strcmp(protocol, "UNIX");
}

static Holder holder_of(ino_t inode) {
  struct stat status = {0};  // all sockets are on one device
  int any = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  fstat(any, &status);
  close(any);
  status.st_ino = inode;
  return is_open(&status) ? INSIDE : OUTSIDE;
}

static struct in6_addr mapped(uint32_t v4) {
  return (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), v4}};
}

static struct in6_addr host_of(const SocketAddress *address) {
  return address->any.sa_family == AF_INET ? mapped(address->v4.sin_addr.s_addr)
                                           : address->v6.sin6_addr;
}

static bool is_wildcard(struct in6_addr host) {
  return IN6_IS_ADDR_UNSPECIFIED(&host) || (IN6_IS_ADDR_V4MAPPED(&host) && !host.s6_addr32[3]);
}

static bool is_loopback(struct in6_addr host) {
  if (is_wildcard(host) || IN6_IS_ADDR_LOOPBACK(&host)) return true;
  return IN6_IS_ADDR_V4MAPPED(&host) && host.s6_addr[12] == IN_LOOPBACKNET;
}

// Gives this machine's address on the route to a host. Connecting for datagrams sends nothing.
static bool find_source(struct in6_addr host, struct in6_addr *source) {
  SocketAddress address = {.v6 = {AF_INET6, htons(DNS_PORT), 0, host, 0}};
  if (IN6_IS_ADDR_V4MAPPED(&host)) {
    address.v4 = (struct sockaddr_in){AF_INET, htons(DNS_PORT), {host.s6_addr32[3]}, {0}};
  }
  socklen_t size = sizeof address.v6;
  int probe = socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return false;
  bool found = !connect(probe, &address.any, size) && !getsockname(probe, &address.any, &size);
  close(probe);
  *source = host_of(&address);
  return found;
}

static bool is_local(struct in6_addr host) {
  struct in6_addr source;
  return is_loopback(host) || (find_source(host, &source) && IN6_ARE_ADDR_EQUAL(&source, &host));
}

// Returns who is bound to an address, by one of the tables that proc_net(5) describes.
static Holder search_table(const char *table, Address address, bool stream) {
  FILE *file = fopen(table, "re");
  if (!file) return NOBODY;  // there is no IPv6
  Holder holder = NOBODY;
  char line[512], digits[33];
  unsigned port, state;
  unsigned long inode;
  while (fgets(line, sizeof line, file)) {
    const char *row = "%*d: %32[0-9A-F]:%x %*s %x %*s %*s %*s %*s %*s %lu";
    if (sscanf(line, row, digits, &port, &state, &inode) != 4) continue;
    if (stream && state != LISTENING) break;  // the listeners come first
    struct in6_addr host;
    uint32_t *words = host.s6_addr32;
    if (sscanf(digits, "%8x%8x%8x%8x", words, words + 1, words + 2, words + 3) == 1) {
      host = mapped(words[0]);
    }
    bool answers = is_wildcard(host) || IN6_ARE_ADDR_EQUAL(&host, &address.host) ||
                   (is_wildcard(address.host) && is_loopback(host));
    if (port == address.port && answers && holder != OUTSIDE) holder = holder_of(inode);
  }
  fclose(file);
  return holder;
}

static Holder holder_at(Address address, bool stream) {
  if (!is_local(address.host)) return OUTSIDE;
  Holder v4 = search_table(stream ? "/proc/net/tcp" : "/proc/net/udp", address, stream);
  Holder v6 = search_table(stream ? "/proc/net/tcp6" : "/proc/net/udp6", address, stream);
  return v4 > v6 ? v4 : v6;
}

static bool is_allowed(Address address) {
  for (size_t i = 0; i < settings.address_count; i++) {
    const Address *allowed = settings.addresses + i;
    bool same = IN6_ARE_ADDR_EQUAL(&allowed->host, &address.host);
    same |= is_loopback(allowed->host) && is_loopback(address.host);
    if (same && allowed->port == address.port) return true;
  }
  return address.port == DNS_PORT;
}

// Returns whether a stream to an address would reach something that the dry run may not use.
bool is_outside(Address address) {
  return !is_allowed(address) && holder_at(address, true) == OUTSIDE;
}

// No program waits for the fate of a datagram, so its refusal cannot change a verdict unnoticed.
static int refuse(bool stream, const char *address) {
  bool can_be_named = address[0] != '@';
  log_refusal(stream ? "refused" : "aside", can_be_named ? address : "all", "%s to %s",
              stream ? "a connection" : "a datagram", address);
  return stream ? -ECONNREFUSED : -EPERM;
}

// Programs connect a datagram socket to any host to learn their own address, and so does
// getaddrinfo(3). Such a socket is connected to that own address, at a port where nothing listens.
static int connect_to_nothing(Call *call, SocketAddress address, Given *given) {
  struct in6_addr source;
  if (!find_source(host_of(&address), &source)) return -ENETUNREACH;
  address.v4.sin_port = 0;
  if (address.any.sa_family == AF_INET) {
    address.v4.sin_addr.s_addr = source.s6_addr32[3];
  } else {
    address.v6.sin6_addr = source;
  }
  given->at = push(call, &address, given->size);
  return 0;
}

static int check_internet(Call *call, const SocketAddress *given_address, Given *given) {
  Address address = {host_of(given_address), ntohs(given_address->v4.sin_port)};
  if (is_allowed(address)) {
    if (address.port != DNS_PORT) log_read(call, "x", "it uses a server");
    return 0;
  }
  bool stream = is_stream(call);
  Holder holder = holder_at(address, stream);
  if (holder == INSIDE || (holder == OUTSIDE && stream && is_download(call))) return 0;
  if (holder == NOBODY && stream) return -ECONNREFUSED;  // as it would be without a sandbox
  if (!stream && call->number == SYS_connect) {
    return connect_to_nothing(call, *given_address, given);
  }
  char host[INET6_ADDRSTRLEN];
  Path text;
  if (IN6_IS_ADDR_V4MAPPED(&address.host)) {
    format(text, "%s:%u", inet_ntop(AF_INET, address.host.s6_addr + 12, host, sizeof host),
           address.port);
  } else {
    format(text, "[%s]:%u", inet_ntop(AF_INET6, &address.host, host, sizeof host), address.port);
  }
  return refuse(stream, text);
}

// Checks a socket that has a name and no file. /proc/net/unix shows each NUL of a name as "@".
static int check_abstract(const Call *call, SocketAddress address, size_t size) {
  char *name = address.file.sun_path;
  for (size_t i = 0; i < size - offsetof(struct sockaddr_un, sun_path); i++) {
    if (!name[i]) name[i] = '@';
  }
  FILE *file = fopen("/proc/net/unix", "re");
  if (!file) return -errno;
  Holder holder = NOBODY;
  char line[512], listed[256];
  unsigned long inode;
  // A connection that waits to be accepted has the name too, so one own socket is enough.
  while (holder != INSIDE && fgets(line, sizeof line, file)) {
    if (sscanf(line, "%*s %*s %*s %*s %*s %*s %lu %255[^\n]", &inode, listed) != 2) continue;
    if (inode && !strcmp(listed, name)) holder = holder_of(inode);
  }
  fclose(file);
  return holder == OUTSIDE ? refuse(is_stream(call), name) : 0;
}

// An address has room for 108 bytes, so the socket's folder gets a short symbolic link.
static int redirect_socket(Call *call, const Place *place, Given *given) {
  if (place->plain) return 0;
  Path folder, alias, path;
  strcpy(folder, place->real);
  char *last = strrchr(folder, '/');
  *last = 0;
  format(alias, "%s/%u", settings.store, network.aliases++);
  format(path, "%s/%s", alias, last + 1);
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  bool fits = strlen(place->real) < sizeof address.sun_path;
  if (!fits && strlen(path) >= sizeof address.sun_path) return -ENAMETOOLONG;
  if (!fits && symlink(folder, alias)) return -errno;
  strcpy(address.sun_path, fits ? place->real : path);
  *given = (Given){push(call, &address, sizeof address), sizeof address};
  return 0;
}

static bool is_resolver(const char *name) {
  for (size_t i = 0; i < settings.path_count; i++) {
    if (settings.paths[i].kind == RESOLVER && is_within(name, settings.paths[i].path)) return true;
  }
  return false;
}

static int check_socket_file(Call *call, const char *path, Given *given) {
  Place place;
  int error = find(call, AT_FDCWD, path, true, &place);
  if (error || !place.exists) return error ? error : -ENOENT;
  if (!S_ISSOCK(place.status.st_mode)) return -ECONNREFUSED;
  bool is_foreign_socket = place.zone == LOWER || place.origin;
  if (is_foreign_socket && !is_resolver(place.name)) return refuse(is_stream(call), place.name);
  return redirect_socket(call, &place, given);
}

static int read_address(const Call *call, Given given, SocketAddress *address) {
  *address = (SocketAddress){.bytes = ""};
  if (given.size >= sizeof address->bytes) return -EINVAL;
  return read_memory(call, given.at, address, given.size);
}

static int check_destination(Call *call, Given *given) {
  if (!given->at || !given->size) return 0;  // the socket is connected
  SocketAddress address;
  int error = read_address(call, *given, &address);
  if (error) return error;
  switch (address.any.sa_family) {
    case AF_INET:
    case AF_INET6: return check_internet(call, &address, given);
    case AF_UNIX:
      if (given->size <= sizeof(sa_family_t)) return -EINVAL;
      if (address.file.sun_path[0]) return check_socket_file(call, address.file.sun_path, given);
      return check_abstract(call, address, given->size);
    case AF_NETLINK:  // without capabilities, it can only ask
      return 0;
    case AF_UNSPEC:  // this disconnects a socket
      return call->number == SYS_connect ? 0 : -EAFNOSUPPORT;
    default:
      log_refusal("refused", "all", "an address of family %d", address.any.sa_family);
      return -EACCES;
  }
}

// Checks the address that is at two of the call's arguments.
static void check_arguments(Call *call, int position) {
  Given given = {call->args[position], (socklen_t)call->args[position + 1]};
  int error = check_destination(call, &given);
  if (error) answer(call, error);
  if (given.at == call->args[position]) return;
  call->args[position] = given.at;
  call->args[position + 1] = given.size;
}

void check_connect(Call *call) { check_arguments(call, 1); }

void check_send(Call *call) {
  if (call->number == SYS_sendto) {
    check_arguments(call, 4);
    return;
  }
  bool is_one = call->number == SYS_sendmsg;
  unsigned count = is_one ? 1 : call->args[2];
  for (unsigned i = 0; i < count && !call->answered; i++) {
    struct msghdr message = {0};
    unsigned long at = call->args[1] + i * sizeof(struct mmsghdr);
    int error = read_memory(call, at, &message, sizeof message);
    Given given = {(unsigned long)message.msg_name, message.msg_namelen};
    if (!error) error = check_destination(call, &given);
    if (!error && given.at == (unsigned long)message.msg_name) continue;
    if (error || !is_one) answer(call, error ? error : -EOPNOTSUPP);
    message.msg_name = (void *)given.at;
    message.msg_namelen = given.size;
    call->args[1] = push(call, &message, sizeof message);
  }
}

// A socket's file is made in the view, like any other.
void check_bind(Call *call) {
  Given given = {call->args[1], (socklen_t)call->args[2]};
  SocketAddress address;
  if (read_address(call, given, &address)) return;  // the kernel refuses it too
  if (address.any.sa_family != AF_UNIX || !address.file.sun_path[0]) return;
  Place place;
  int error = find(call, AT_FDCWD, address.file.sun_path, false, &place);
  if (!error) error = place.exists ? -EADDRINUSE : prepare_entry(&place);
  if (!error) error = redirect_socket(call, &place, &given);
  if (error) answer(call, error);
  call->args[1] = given.at;
  call->args[2] = given.size;
}
