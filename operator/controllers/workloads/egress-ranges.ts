import { BlockList, isIP } from 'node:net';

// fd00:ec2::/32 is AWS's IPv6 metadata range. The last two are the NAT64 and 6to4 forms of 169.254.0.0/16.
export const LINK_LOCAL_RANGES = [
  '169.254.0.0/16',
  'fe80::/10',
  'fd00:ec2::/32',
  '64:ff9b::a9fe:0/112',
  '2002:a9fe::/32',
];
export const IPV4_MAPPED_RANGE = '::ffff:0:0/96';
const MAPPED_LINK_LOCAL_RANGE = '::ffff:169.254.0.0/112';

interface Range {
  address: string;
  prefixLength: number;
  family: 'ipv4' | 'ipv6';
}

/** Undefined unless `cidr` is an IP address and a prefix length. */
export function parseRange(cidr: string): Range | undefined {
  const [, address = '', prefixLength] = /^([\da-f.:]+)\/(\d+)$/i.exec(cidr) ?? [];
  const version = isIP(address);
  if (!version || Number(prefixLength) > (version === 4 ? 32 : 128)) return undefined;
  return { address, prefixLength: Number(prefixLength), family: version === 4 ? 'ipv4' : 'ipv6' };
}

/** Whether every address of `innerCidr` is in `outerCidr`. Ranges of different families never contain each other. */
export function containsRange(outerCidr: string, innerCidr: string): boolean {
  const [outer, inner] = [parseRange(outerCidr), parseRange(innerCidr)];
  if (!outer || outer.family !== inner?.family || outer.prefixLength > inner.prefixLength) return false;
  const subnet = new BlockList();
  subnet.addSubnet(outer.address, outer.prefixLength, outer.family);
  return subnet.check(inner.address, inner.family);
}

export function isLinkLocal(cidr: string): boolean {
  return [...LINK_LOCAL_RANGES, MAPPED_LINK_LOCAL_RANGE].some((range) => containsRange(range, cidr));
}

export function formatHostRange(address: string): string {
  return `${address}/${isIP(address) === 4 ? 32 : 128}`;
}
