-- Gives each guide and experiment a link to Colab, when the site is built on GitHub.
function Pandoc(page)
  local repository = os.getenv("GITHUB_REPOSITORY")
  local folder, name = quarto.doc.input_file:match("([^/]+)/([^/]+)%.%w+$")
  if repository and (folder == "guides" or folder == "experiments") then
    local address = "https://colab.research.google.com/github/%s/blob/main/nbs/%s/%s.ipynb"
    local link = pandoc.Link("Open in Colab", address:format(repository, folder, name))
    page.blocks:insert(1, pandoc.Para(link))
  end
  return page
end
