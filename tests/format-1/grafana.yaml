- account:
    id: 4
    uid: ud7454bcd5905
    name: keywell-7bca70235c0a-o web
    login: sa-1-keywell-7bca70235c0a-o-web
    orgId: 1
    isDisabled: false
    role: Viewer
    avatarUrl: ''
    tokens: 1
  tokens:
  - id: 5
    name: keywell-7bca70235c0a web v1 1798564832980
    created: '2026-12-29T17:20:33Z'
    lastUsedAt: '2026-12-29T17:20:33Z'
    expiration: '2027-01-12T17:20:33Z'
    secondsUntilExpiration: 0
    hasExpired: false
    isRevoked: false
