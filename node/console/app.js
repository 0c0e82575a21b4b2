// Shows the page that the address names, as in #/topic?topic=orders&partition=2.

import { get } from './api.js'
import { clusterPage } from './cluster.js'
import { empty, fill, h } from './dom.js'
import { groupPage, groupsPage } from './groups.js'
import { lineagePage } from './lineage.js'
import { schemasPage, subjectPage } from './schemas.js'
import { topicPage, topicsPage } from './topics.js'

/** @type {Map<string, {tab: string, draw: (visit: import('./api.js').Visit) => void}>} */
const PAGES = new Map([
  ['cluster', { tab: 'Cluster', draw: clusterPage }],
  ['topics', { tab: 'Topics', draw: topicsPage }],
  ['topic', { tab: 'Topics', draw: topicPage }],
  ['lineage', { tab: 'Topics', draw: lineagePage }],
  ['groups', { tab: 'Groups', draw: groupsPage }],
  ['group', { tab: 'Groups', draw: groupPage }],
  ['schemas', { tab: 'Schemas', draw: schemasPage }],
  ['subject', { tab: 'Schemas', draw: subjectPage }],
])

let leave = new AbortController()

function show() {
  leave.abort()
  leave = new AbortController()
  const [, name, search] = /^#\/([^?]*)(.*)$/.exec(location.hash) ?? []
  const page = PAGES.get(name || 'cluster')
  for (const tab of document.querySelectorAll('nav a')) {
    tab.ariaCurrent = tab.textContent === page?.tab ? 'page' : null
  }
  const main = h('main')
  document.querySelector('main')?.replaceWith(main)
  if (page) page.draw({ main, params: new URLSearchParams(search), signal: leave.signal })
  else fill(main, empty('There is no such page.'))
  document.title = `${main.querySelector('h1')?.textContent ?? page?.tab ?? 'Console'} · Asof`
}

addEventListener('hashchange', show)
show()

/** @type {{user: string | null, node: number, version: string} | null} */
const session = await get('console/api/session', {}).catch(() => null)
const corner = document.getElementById('session')
if (session && corner) {
  fill(corner, session.user && `${session.user} · `, `node ${session.node} · v${session.version}`)
}
