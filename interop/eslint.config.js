import js from '@eslint/js'
import globals from 'globals'

const CONSOLE = ['node/console/**']

export default [
  js.configs.recommended,
  { ignores: CONSOLE, languageOptions: { globals: globals.node } },
  { files: CONSOLE, languageOptions: { globals: globals.browser } },
]
