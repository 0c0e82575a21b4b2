// The list of topics, and one topic: its records, its partitions and its settings.

import { get, keepFresh } from './api.js'
import { badge, card, empty, finder, h, link, showing, table } from './dom.js'
import { count, whole } from './format.js'
import { recordBrowser } from './records.js'

/**
 * @typedef {{name: string, partitions: number, replicas: number, frozen: number, immutable: boolean, trail: boolean}} Listed
 * @typedef {{node: number, state?: string, end?: number}} Replica
 * @typedef {{partition: number, start: number, end: number, leader: number | null, replicas: Replica[]}} Partition
 * @typedef {{settings: Record<string, string>, overridden: string[]}} Settings
 * @typedef {Settings & {partitions: number, replicas: number, page: Partition[]}} Topic
 */

/** @type {Record<string, string>} */
const KINDS = {
  behind: 'under-replicated',
  rejoining: 'under-replicated',
  repairing: 'repairing',
  damaged: 'repairing',
  down: 'down',
}

/**
 * @param {Replica} replica
 * @param {number | null} leader
 */
export function replicaBadge({ node, state = 'current', end }, leader) {
  const position = end !== undefined && state !== 'down' && ` at ${end}`
  const role = state === 'current' ? node === leader && ' leads' : ` ${state}`
  return badge(
    KINDS[state] ?? (node === leader ? 'healthy' : ''),
    h('b', '', `node ${node}`),
    role,
    position,
  )
}

/** @param {Listed[]} topics */
function drawTopics(topics) {
  const rows = topics.map((it) => [
    [
      link('topic', { topic: it.name }, it.name),
      ' ',
      it.trail && badge('', 'audit trail'),
      it.immutable && badge('', 'immutable'),
    ],
    it.frozen ? badge('frozen', `${whole(it.frozen)} frozen`) : badge('healthy', 'live'),
    whole(it.partitions),
    it.replicas,
  ])
  if (!rows.length) return empty('No topics to show.', 'asof topic create events')
  return table(['Topic', 'State', '#Partitions', '#Replicas'], rows)
}

/** @param {import('./api.js').Visit} visit */
export function topicsPage({ main, signal }) {
  /** @type {Listed[]} */
  let topics = []
  const list = h('div')
  const show = showing(list, drawTopics)
  const find = finder('Find a topic', () => show(find.narrow(topics)))
  main.append(h('h1', '', 'Topics'), h('section', 'card', find.element, list))
  keepFresh(main, signal, async () => {
    topics = await get('console/api/topics', {}, signal)
    show(find.narrow(topics))
  })
}

/**
 * @param {string} topic
 * @param {number} chosen
 * @param {Topic} described
 */
function drawPartitions(topic, chosen, { partitions, page }) {
  const rows = page.map(({ partition, start, end, leader, replicas }) => [
    partition === chosen ? h('b', '', partition) : link('topic', { topic, partition }, partition),
    leader === null ? badge('frozen', 'frozen') : badge('healthy', 'live'),
    start,
    leader === null ? `≥ ${end}` : end,
    replicas.map((it) => replicaBadge(it, leader)),
  ])
  const [first, next] = [page[0].partition, page[0].partition + page.length]
  const pages = h(
    'div',
    'toolbar',
    first > 0 && link('topic', { topic, partition: first - 1 }, '← Earlier'),
    h('span', 'muted', `${first} to ${next - 1} of ${whole(partitions)}`),
    next < partitions && link('topic', { topic, partition: next }, 'Later →'),
  )
  return card(
    'Partitions',
    table(['Partition', 'State', '#Start', '#End', 'Replicas'], rows),
    page.length < partitions && pages,
  )
}

/** @param {Settings} topic */
function drawSettings({ settings, overridden }) {
  const ordered = Object.entries(settings).sort(
    ([a], [b]) => +overridden.includes(b) - +overridden.includes(a),
  )
  const rows = ordered.map(([name, value]) => {
    const kind = overridden.includes(name) ? 'set' : 'muted'
    return [h('code', kind, name), h('code', kind, value)]
  })
  return card(
    ['Settings', h('span', 'muted', 'Defaults are grey')],
    table(['Setting', 'Value'], rows),
  )
}

/** @param {import('./api.js').Visit} visit */
export function topicPage(visit) {
  const { main, params, signal } = visit
  const [topic, partition] = [params.get('topic') ?? '', Number(params.get('partition')) || 0]
  const [size, partitions, settings] = [h('span', 'muted'), h('div'), h('div')]
  const described = h('div', 'pair uneven', partitions, settings)
  const showSize = showing(size, (/** @type {string} */ text) => text)
  const showPartitions = showing(partitions, (/** @type {Topic} */ it) =>
    drawPartitions(topic, partition, it),
  )
  const showSettings = showing(settings, drawSettings)
  main.append(
    h('div', 'title', h('h1', '', topic), size),
    recordBrowser(visit, topic, partition),
    described,
  )
  keepFresh(described, signal, async () => {
    /** @type {Topic} */
    const it = await get('console/api/topic', { topic, partition }, signal)
    showSize(`${count(it.partitions, 'partition')}, ${count(it.replicas, 'replica')}`)
    showPartitions(it)
    showSettings({ settings: it.settings, overridden: it.overridden })
  })
}
